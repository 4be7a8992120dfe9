"""The built-in adapters and checkpoint loaders, registered as any plugin's are."""
