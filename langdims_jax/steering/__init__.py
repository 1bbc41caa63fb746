"""Finding language dimensions and overwriting them (Zhong et al., arXiv 2510.07213)."""
