"""The language: its types, front end, IR and passes. It knows no target and no device."""
