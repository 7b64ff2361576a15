"""The real packages' side of the round trips. Each module runs in a process without narrowbit.

A module has `produce(source, folder, calibration, **recipe)`, which writes a checkpoint, and
`load(folder)`, which returns the package's model and a function from a layer to its decoded weight
(None for a float layer).
"""
