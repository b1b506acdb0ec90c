"""From a Kernel to the source of functions that a GPU runs. `schedule` lists the steps."""
