"""The bundled experiments, a file each. Installed as `octjax.configs`."""
