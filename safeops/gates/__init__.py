"""Gates: the places where results become visible or permanent, and so where a deferred fault is raised."""
