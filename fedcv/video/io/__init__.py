"""Reading clips: manifests, folder layouts, decoding, and the cache of latents."""
