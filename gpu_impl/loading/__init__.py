"""From a model's name to a runner on a device."""
