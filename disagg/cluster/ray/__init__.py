"""The controller and the Ray actors: the only importer of Ray."""
