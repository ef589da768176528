"""Build the manifest of a store from the checkpoints of a finished conversion."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from lakm_scale.conversion.job import ConversionJob, StreamedShard
from lakm_scale.conversion.shard_groups import ShardGroup
from lakm_scale.conversion.tasks import ConversionResult
from lakm_scale.errors import InputError
from lakm_scale.formats.labels.encoding import LabelDictionary
from lakm_scale.formats.reader import Reader
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import map_requests
from lakm_scale.pairing.column_pairing import check_label_row_counts
from lakm_scale.pairing.store_order import ASSUMED_ORDER_KEY, MIXED_ORDER, detect_assumed_order
from lakm_scale.store.manifest import Manifest
from lakm_scale.store.segment_writer import WrittenSegment, write_run_codes


def build_manifest(job: ConversionJob, result: ConversionResult, base: Manifest | None = None) -> Manifest:
    """Assign codes to the labels in input order, write them to the segments, and return the manifest.

    The new segments follow those of `base`, the store that is appended to. Their `directory_name` is their name in
    `job.segment_directory`.
    """
    first = job.readers[0]
    base = base or Manifest(first.n_features, first.dtype.name, [], [], [], [], 0, 0, {}, [])
    streamed_shards = {
        shard: streamed
        for first_shard, group in result.streamed_groups.items()
        for shard, streamed in enumerate(group.shards, first_shard)
    }
    shard_lengths = _get_shard_lengths(job, streamed_shards)
    if job.label_column is not None:
        check_label_row_counts(job.label_column, job.readers, shard_lengths, job.max_rows)
    if not sum(shard_lengths):
        raise InputError(f"{first.name} holds no rows.")

    dictionary = LabelDictionary(base.label_values, base.label_counts, base.null_count)
    nonfinite_count = base.nonfinite_count
    first_row_checksums: list[int | None] = [None] * len(job.readers)

    def encode_segment(written: WrittenSegment) -> tuple[WrittenSegment, Any]:
        nonlocal nonfinite_count
        nonfinite_count += written.nonfinite_count
        for shard, checksum in written.first_row_checksums.items():
            first_row_checksums[shard - job.first_shard] = checksum
        return written, dictionary.add(written.label_values, written.label_counts)

    def list_segment_starts(group: ShardGroup) -> Sequence[int]:
        streamed = result.streamed_groups.get(group.first_shard)
        row_count = sum(shard_lengths[group.shards.start : group.shards.stop])
        return range(0, row_count, job.batch_rows) if streamed is None else streamed.segment_starts

    segment_starts = [(group.first_shard, start) for group in job.groups for start in list_segment_starts(group)]
    # The three steps are lazy, so only the label values of a few segments are in memory at once.
    map_segments = partial(map_requests, job.segment_directory)
    segments = map_segments(lambda start: _load_finished_segment(job, *start), segment_starts)
    entries = list(map_segments(lambda encoded: write_run_codes(*encoded), map(encode_segment, segments)))
    base_checksums = base.first_row_checksums
    manifest = Manifest(
        n_features=first.n_features,
        dtype=first.dtype.name,
        shards=base.shards + _get_shard_names(job.readers),
        segments=base.segments + entries,
        label_values=dictionary.values,
        label_counts=dictionary.counts,
        null_count=dictionary.null_count,
        nonfinite_count=nonfinite_count,
        table_metadata=_merge_table_metadata(base, job, streamed_shards),
        first_row_checksums=None if base_checksums is None else base_checksums + first_row_checksums,
    )
    shard_rows = base.get_shard_rows() + shard_lengths + [0] * (len(job.readers) - len(shard_lengths))
    return manifest if manifest.get_shard_rows() == shard_rows else copy.replace(manifest, shard_rows=shard_rows)


def record_assumed_order(manifest: Manifest, readers: list[Reader]) -> Manifest:
    """Return `manifest` with the order of `readers` if that was ambiguous, or without any order if it has labels."""
    metadata = dict(manifest.table_metadata)
    orders = {metadata.pop(ASSUMED_ORDER_KEY, None), detect_assumed_order(readers)} - {None}
    if orders and not manifest.label_values:
        metadata[ASSUMED_ORDER_KEY] = orders.pop() if len(orders) == 1 else MIXED_ORDER
    return copy.replace(manifest, table_metadata=metadata)


def _get_shard_lengths(job: ConversionJob, streamed: dict[int, StreamedShard]) -> list[int]:
    """Return the row count of each shard, up to the one in which `max_rows` is reached."""
    lengths = []
    row_count = 0
    for shard, reader in enumerate(job.readers):
        if row_count == job.max_rows:
            break
        lengths.append(streamed[shard].n_rows if shard in streamed else reader.n_rows or 0)
        row_count += lengths[-1]
    return lengths


def _load_finished_segment(job: ConversionJob, shard: int, row_in_shard: int) -> WrittenSegment:
    written = job.load_segment_checkpoint(shard, row_in_shard)
    if written is None:
        raise AccessError(
            f"A finished segment is missing from {job.segment_directory}. Run this again to rewrite the segment."
        )
    return written


def _get_shard_names(readers: list[Reader]) -> list[str]:
    """Return the names of `readers` without their common directory."""
    paths = [reader.name.split("/") for reader in readers]
    directories_by_depth = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, directories_by_depth)))
    return ["/".join(path[common_depth:]) for path in paths]


def _merge_table_metadata(base: Manifest, job: ConversionJob, streamed: dict[int, StreamedShard]) -> dict[str, Any]:
    """Return the metadata of the first shard of the store, with the totals of all shards where they are not 0."""
    shard_metadata = [
        streamed[shard].table_metadata if shard in streamed else reader.get_table_metadata()
        for shard, reader in enumerate(job.readers)
    ]
    first_metadata = dict(shard_metadata[0])
    unmatched_count = first_metadata.get("unmatched_rows", 0)  # of a store that is the input
    if job.label_column is not None:
        unmatched_count = job.label_column.unmatched_count
        if "label_column" in first_metadata:
            first_metadata["label_column"] = None
    totals = {
        "empty_rows": sum(metadata.get("empty_rows", 0) for metadata in (base.table_metadata, *shard_metadata)),
        "unmatched_rows": base.table_metadata.get("unmatched_rows", 0) + unmatched_count,
    }
    merged = (base.table_metadata if base.segments else first_metadata) | totals
    return {key: value for key, value in merged.items() if key not in totals or value}
