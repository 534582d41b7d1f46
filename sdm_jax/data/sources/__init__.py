"""The sources of videos. `source.py` defines their interface, and `registry.py` names them."""
