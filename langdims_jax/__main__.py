from langdims_jax.cli.main import main

main()
