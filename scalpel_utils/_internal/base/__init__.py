"""Settings, files, the cache, and the fast paths under the method."""
