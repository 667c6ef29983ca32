"""The measuring command of `tune --on-device`. Each run is a process of its own.

__main__    reads the request, sets the bank up before CANN starts, and prints the reply
probe       what is installed, and which devices there are
timing      device events, with L2 cold or warm
product, attention, function    the three forms of `kinds.protocols.TorchCall`
"""
