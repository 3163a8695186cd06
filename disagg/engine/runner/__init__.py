"""The model runner: launches a step on the device."""
