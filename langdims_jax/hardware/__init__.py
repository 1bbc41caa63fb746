"""What depends on the machines: meshes, step sizes, compilation and hosts."""
