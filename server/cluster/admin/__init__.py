"""The admin API of a node, which answers for others too. Only a cluster imports it.

Devices are looked for on every node. Figures and settings cover the workers of one supervisor.
"""
