"""Stand-in kubelets. One process plays every node, and runs pod commands as local processes."""
