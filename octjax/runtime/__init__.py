"""What JAX runs on: processors, devices, hosts, number formats and the compiler."""
