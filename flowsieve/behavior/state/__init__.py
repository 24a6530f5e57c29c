"""The bounded tables behind a window. Every update is commutative, so the order of the flows does not matter."""
