"""Studies: many runs from one YAML."""
