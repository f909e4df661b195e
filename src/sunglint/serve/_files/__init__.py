"""Ray Serve's YAML files: reading and checking one, importing its applications, deploying them."""
