"""Workers as Ray actors, the nodes of a cluster, and Ray jobs. The only package that imports Ray."""
