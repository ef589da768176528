"""Commands that write and inspect stores."""

from typing import Any

import click

from lakm_scale.cli.options import (
    budget_flags,
    combine_options,
    drop_unset_options,
    json_flag,
    labels_flag,
    nonfinite_flag,
    overwrite_flag,
    scheduler_flag,
    thread_flags,
)
from lakm_scale.cli.output import print_result
from lakm_scale.cli.read_options import label_file_flags, read_flags, storage_flag
from lakm_scale.io.interrupts import ignore_interrupts

_source_flags = combine_options(
    click.argument("sources", metavar="SOURCE...", nargs=-1, required=True),
    click.argument("store"),
    labels_flag,
    read_flags,
    nonfinite_flag,
    click.option("--allow-duplicates", is_flag=True, help="Accept a file that is given twice or is in STORE already."),
)


@click.command()
@_source_flags
@overwrite_flag
@scheduler_flag
@budget_flags
@json_flag
def convert(sources: tuple[str, ...], store: str, as_json: bool, **options: Any) -> None:
    """Write the rows of SOURCE to a STORE, grouped by predicted cluster. Run it again to resume it."""
    from lakm_scale import convert

    _print_committed_store(convert(list(sources), store, **drop_unset_options(options)), as_json)


@click.command()
@_source_flags
@scheduler_flag
@budget_flags
@json_flag
def append(sources: tuple[str, ...], store: str, as_json: bool, **options: Any) -> None:
    """Add the rows of SOURCE to the end of a STORE."""
    from lakm_scale import append

    _print_committed_store(append(list(sources), store, **drop_unset_options(options)), as_json)


@click.command()
@click.argument("store")
@click.option("--labels", metavar="FILE", required=True, help="The new predicted cluster of each row.")
@click.option("--out", metavar="STORE", help="Write a new store, and leave STORE unchanged.")
@label_file_flags
@overwrite_flag
@scheduler_flag
@budget_flags
@json_flag
def regroup(store: str, as_json: bool, **options: Any) -> None:
    """Group the rows of a STORE under new predictions."""
    from lakm_scale import regroup

    _print_committed_store(regroup(store, **drop_unset_options(options)), as_json)


@click.command()
@click.argument("store")
@storage_flag
@json_flag
def info(store: str, as_json: bool, storage_options: dict[str, Any] | None) -> None:
    """Describe a STORE."""
    from lakm_scale import open_store

    _print_store_info(open_store(store, storage_options=storage_options).info(), as_json)


@click.command()
@click.argument("store")
@storage_flag
@thread_flags
@json_flag
def verify(store: str, as_json: bool, storage_options: dict[str, Any] | None, **options: Any) -> None:
    """Check every chunk of a STORE against its checksum."""
    from lakm_scale import open_store

    opened_store = open_store(store, storage_options=storage_options)
    chunk_count = opened_store.verify(**drop_unset_options(options))
    summary = {"ok": f"{chunk_count:,} chunks match their checksums"}
    print_result({"path": opened_store.path, "chunks": chunk_count}, as_json, summary)


@click.command()
@click.argument("output")
@storage_flag
@json_flag
def discard(output: str, as_json: bool, **options: Any) -> None:
    """Delete the temporary files of an interrupted job for OUTPUT. A finished OUTPUT is kept."""
    from lakm_scale import discard

    was_discarded = discard(output, **drop_unset_options(options))
    summary = {"discarded": "the unfinished work" if was_discarded else "nothing: there was none"}
    print_result({"discarded": was_discarded}, as_json, summary)


def _print_committed_store(store: Any, as_json: bool) -> None:
    """Print a store that has just been committed. A late interrupt must not make the command report a failure."""
    ignore_interrupts()
    _print_store_info(store.info(), as_json)


def _print_store_info(store_info: dict[str, Any], as_json: bool) -> None:
    from lakm_scale.display.text import summarize_store

    print_result(store_info, as_json, summarize_store(store_info))


COMMANDS = [convert, append, regroup, info, verify, discard]
