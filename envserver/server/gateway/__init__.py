"""The process that holds remote trainers' pools, behind one TCP port."""
