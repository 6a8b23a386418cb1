"""Looking after a store: fsck, repair, gc and mirror."""
