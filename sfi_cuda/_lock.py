"""The library's only lock. Steps do not take it: it guards what caches and threads share."""

import os
import threading

LOCK = threading.RLock()
# A child has only the thread that forked it, so no other may hold the lock at that moment.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
