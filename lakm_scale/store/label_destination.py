"""The destination of a job's labels, and the work directory that they are written in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from lakm_scale.io.atomic_output import check_replaceable, is_permanent_error, open_output_transaction
from lakm_scale.io.locations import Location, LocationLike, delete_recursively, list_names, resolve_location
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.io.transactions.base import OutputTransaction, log_resumable_work
from lakm_scale.store.labels import is_label_directory, set_content_id

_OUTPUT_KIND = "label array"


class LabelDestination(ABC):
    """The final location of labels, and a work directory to write them in."""

    staging_directory: Location | None = None  # it may hold the work of earlier runs
    work_directory: Location | None = None
    owner: Any = None  # see `LabelArray`

    @abstractmethod
    def begin(self, fingerprint: str | None) -> Location:
        """Set and return `work_directory`. It holds what an interrupted job with the same `fingerprint` left."""

    @abstractmethod
    def commit(self, labels: Location) -> Location:
        """Move the completed `labels` from `work_directory` to their final location, and return that."""

    @abstractmethod
    def abort(self, keep: bool, error: BaseException) -> None:
        """After the failure `error`, delete `work_directory`, or `keep` it for another run to resume."""


class ScratchDestination(LabelDestination):
    """Scratch space, which lasts as long as the labels are in use."""

    def __init__(self, parent: str | None) -> None:
        self.owner = ScratchSpace(parent)

    def begin(self, fingerprint: str | None) -> Location:
        if self.work_directory is None:
            self.work_directory = resolve_location(self.owner.make_path("labels"))
            self.work_directory.mkdir()
        return self.work_directory

    def commit(self, labels: Location) -> Location:
        for name in list_names(labels.parent) - {labels.name}:
            delete_recursively(labels.parent / name)
        return labels

    def abort(self, keep: bool, error: BaseException) -> None:
        if not keep:
            self.owner.close()


class TransactionDestination(LabelDestination):
    """An output path, of which this job is the only writer."""

    def __init__(self, transaction: OutputTransaction[Any], overwrite: bool) -> None:
        self.transaction = transaction
        self.staging_directory = transaction.staging_directory
        self._overwrite = overwrite

    def begin(self, fingerprint: str | None) -> Location:
        self.work_directory = self.transaction.open_work_directory(fingerprint)
        return cast(Location, self.work_directory)

    def commit(self, labels: Location) -> Location:
        check_replaceable(self.transaction.target, _OUTPUT_KIND, is_label_directory, self._overwrite)
        set_content_id(labels)
        self.transaction.commit(labels)
        return cast(Location, self.transaction.target)

    def abort(self, keep: bool, error: BaseException) -> None:
        if not keep:
            self.transaction.delete_work_directory()
        elif is_permanent_error(error):
            # The transaction would delete the work, but a wrong setting or a damaged chunk is easy to correct.
            self.transaction.resumable_directory = None
            log_resumable_work(self.transaction)


@contextmanager
def open_label_destination(
    path: LocationLike | LabelDestination | None, overwrite: bool, storage_options: Any
) -> Iterator[LabelDestination | None]:
    """Yield a `TransactionDestination` for a path or URL. None and a `LabelDestination` are yielded unchanged."""
    if path is None or isinstance(path, LabelDestination):
        yield path
        return
    with open_output_transaction(resolve_location(path, storage_options), _OUTPUT_KIND) as transaction:
        check_replaceable(transaction.target, _OUTPUT_KIND, is_label_directory, overwrite)
        yield TransactionDestination(transaction, overwrite)
