"""The one training loop, and the devices, ranks and files that it runs on."""
