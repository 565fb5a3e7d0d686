"""A fork server imports this, to outlive a signal to the whole job.

If it died, the program would take all its children for dead. It ends with the last of them anyway.
"""

import signal

from runmgr import children

# It ignores SIGINT by itself, and would hand our handler for that to its children.
children.catch(children.SIGNALS - {signal.SIGINT}, lambda number, frame: None)
