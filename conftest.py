import os

# The guard would hide a wrong GPU backend behind the next one, and add its waits to those that tests count.
os.environ["MDM_KERNELS_GUARD"] = "0"
