"""The interface and the timing of a lease: a lock that expires unless its holder keeps renewing it."""

import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location

LEASE_SECONDS = 30.0  # without a renewal, after which another writer may take over
RENEWALS_PER_LEASE = 10
_POLLS_PER_RENEWAL = 4
_logger = logging.getLogger("lakm_scale")


class Lease(ABC):
    """A lease that a background thread renews, from a successful `acquire` until `release`."""

    def __init__(self) -> None:
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, name="lakm-lease", daemon=True)

    @abstractmethod
    def acquire(self) -> bool:
        """Return False if another holder is alive. One that may be is polled until it renews or its lease expires."""

    @abstractmethod
    def renew(self) -> bool:
        """Extend the lease. Returns False if another writer has taken over."""

    @abstractmethod
    def release(self) -> None:
        """Stop renewing the lease, and delete it."""

    def _renew_periodically(self) -> None:
        while not self._released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(AccessError, OSError):  # the next renewal may succeed
                self.renew()


def is_expired(age_seconds: float) -> bool:
    """Return whether a lease that was last renewed `age_seconds` ago has expired."""
    return age_seconds > LEASE_SECONDS


def get_poll_seconds() -> float:
    """Return the interval at which a waiting writer checks whether the holder has renewed its lease."""
    return LEASE_SECONDS / RENEWALS_PER_LEASE / _POLLS_PER_RENEWAL


def log_wait(lock: Location) -> None:
    _logger.warning("%s is held. Waiting up to %.0f s to see if its writer is alive.", lock, LEASE_SECONDS)
