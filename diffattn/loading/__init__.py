"""Loading a pipeline and its adapters, and placing it on a device."""
