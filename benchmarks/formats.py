"""Conversion of generated files in each format.

speed   compares it with the libraries that only read the file, and with a synced copy
memory  measures its peak memory as the row count grows
build   only writes the files that `speed` needs
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pathlib import Path
from statistics import median
from typing import NamedTuple

import format_readers
import format_writers
import numpy as np
from data import CLUSTER_COUNT, DATA_DIRECTORY, build_once
from file_io import copy_and_sync, fill_page_cache, list_files, remove_path
from format_writers import BLOCK_ROWS
from harness import print_table
from timing import measure_in_subprocess, time_call

import lakm_scale

INPUT_DIRECTORY = DATA_DIRECTORY / "formats"
OUTPUT_PATH = INPUT_DIRECTORY / "out"


class Format(NamedTuple):
    row_count: int
    write: Callable[[Path, int], None]
    peers: dict[str, Callable[[Path], object]]
    convert_options: dict  # without a label column, the labels come from a `.npy` file
    open_source: Callable[[Path], object] = str  # returns the source of `convert`
    file_name: str | None = None  # if it reads the file of another format


class ConversionInput(NamedTuple):
    path: Path
    convert_options: dict
    open_source: Callable[[Path], object]


class MemoryRun(NamedTuple):
    memory_limit: str | None
    row_multiplier: int
    class_count: int | None = None

    def __str__(self) -> str:
        text = f"{self.memory_limit or 'default'}, {self.row_multiplier}x"
        return text if self.class_count is None else f"{text}, {self.class_count:,} labels"


# The segments of a short input grow with it up to a cap, so 1x runs both below the cap and, under 128 MB, at it.
MEMORY_RUNS = [
    MemoryRun("128MB", 1),
    MemoryRun("128MB", 10),
    MemoryRun(None, 1),
    MemoryRun(None, 10),
    MemoryRun(None, 10, class_count=65_536),
]
FIRST_COLUMN_OPTIONS = {"label_column": 0}
HIGGS_OPTIONS = {"label_column": 0, "dtype": "float32"}
NAMED_COLUMN_OPTIONS = {"label_column": "label", "id_column": "id"}
RAW_READERS = {"numpy": partial(np.fromfile, dtype=np.uint8)}
HDF5_READERS = {"h5py": format_readers.read_hdf5}
PARQUET_READERS = {
    "polars": format_readers.read_parquet_with_polars,
    "pyarrow": format_readers.read_parquet_with_pyarrow,
}


def make_text_format(row_count: int, number_format: str, delimiter: str, convert_options: dict) -> Format:
    write = partial(format_writers.write_text, number_format=number_format, delimiter=delimiter)
    return Format(row_count, write, format_readers.make_text_readers(delimiter), convert_options)


def make_header_csv_format(row_count: int, quote_style: str) -> Format:
    write = partial(format_writers.write_csv_with_header, quote_style=quote_style)
    return Format(row_count, write, format_readers.make_text_readers(has_header=True), NAMED_COLUMN_OPTIONS)


def make_parquet_format(row_count: int, as_list_column: bool) -> Format:
    write = partial(format_writers.write_parquet, as_list_column=as_list_column)
    return Format(row_count, write, PARQUET_READERS, NAMED_COLUMN_OPTIONS)


def make_query_format(
    library: str, open_query: Callable[[Path], object], run_query: Callable[[object], object]
) -> Format:
    peers = {library: lambda path: run_query(open_query(path))}
    parquet_format = make_parquet_format(1_000_000, as_list_column=True)
    return parquet_format._replace(peers=peers, open_source=open_query, file_name="lists.parquet")


def make_ipc_format(compression: str | None) -> Format:
    write = partial(format_writers.write_ipc, compression=compression)
    return Format(1_000_000, write, {"pyarrow": format_readers.read_ipc}, NAMED_COLUMN_OPTIONS)


def make_safetensors_format(dtype: str) -> Format:
    write = partial(format_writers.write_safetensors, dtype=dtype)
    return Format(1_000_000, write, {"safetensors": format_readers.read_safetensors}, {})


def list_array_shards(path: Path) -> str:
    return f"{path}/*.npy"


FORMATS = {
    "higgs.csv.gz": Format(
        2_000_000, format_writers.write_gzipped_higgs, format_readers.make_text_readers(), HIGGS_OPTIONS
    ),
    "higgs.zip": Format(
        1_000_000, format_writers.write_zipped_higgs, format_readers.make_text_readers(), HIGGS_OPTIONS
    ),
    "higgs.csv": make_text_format(1_000_000, "%.18e", ",", HIGGS_OPTIONS),
    "short.tsv": make_text_format(2_000_000, "%.3f", "\t", FIRST_COLUMN_OPTIONS),
    "spaces.dat": make_text_format(2_000_000, "%g", " ", FIRST_COLUMN_OPTIONS),
    "named.csv": make_header_csv_format(2_000_000, "necessary"),
    "quoted.csv": make_header_csv_format(2_000_000, "non_numeric"),
    "a.bvecs": Format(8_000_000, partial(format_writers.write_vecs, dtype="uint8"), RAW_READERS, {}),
    "a.fvecs": Format(2_000_000, partial(format_writers.write_vecs, dtype="float32"), RAW_READERS, {}),
    "a.u8bin": Format(8_000_000, format_writers.write_u8bin, RAW_READERS, {}),
    "a.npy": Format(2_000_000, format_writers.write_npy, {"numpy": np.load}, {}),
    "a.bvecs.gz": Format(
        6_000_000, partial(format_writers.write_vecs, dtype="uint8"), {"isal": format_readers.read_gzip}, {}
    ),
    "cifar.tar.gz": Format(
        100_000, format_writers.write_cifar, {"tarfile": format_readers.read_tar}, FIRST_COLUMN_OPTIONS
    ),
    "lists.parquet": make_parquet_format(2_000_000, as_list_column=True),
    "columns.parquet": make_parquet_format(8_000_000, as_list_column=False),
    "a.hdf5": Format(2_000_000, format_writers.write_hdf5, HDF5_READERS, {}),
    "gzip.hdf5": Format(
        500_000, partial(format_writers.write_hdf5, compression=1, chunks=(2000, 128)), HDF5_READERS, {}
    ),
    "a.zarr": Format(2_000_000, format_writers.write_zarr, {"zarr": format_readers.read_zarr}, {}),
    "a.arrow": make_ipc_format(None),
    "lz4.feather": make_ipc_format("lz4"),
    "hugging-face": Format(
        1_000_000,
        format_writers.write_hugging_face,
        {"datasets": format_readers.read_hugging_face},
        NAMED_COLUMN_OPTIONS,
    ),
    "a.jsonl": Format(
        150_000,
        format_writers.write_json_lines,
        {"pyarrow": format_readers.read_json_with_pyarrow, "polars": format_readers.read_json_with_polars},
        NAMED_COLUMN_OPTIONS,
    ),
    "words.vec": Format(
        100_000, format_writers.write_word2vec, {"polars": format_readers.read_word2vec_with_polars}, {}
    ),
    "a.safetensors": make_safetensors_format("float32"),
    "bf16.safetensors": make_safetensors_format("bfloat16"),
    "images.idx": Format(600_000, format_writers.write_idx, RAW_READERS, {}),
    "a.raw": Format(1_000_000, format_writers.write_raw, RAW_READERS, {"width": 128, "dtype": "float32"}),
    "a.h5ad": Format(
        1_000_000, format_writers.write_h5ad, {"anndata": format_readers.read_h5ad}, {"label_column": "label"}
    ),
    "a.zarr.zip": Format(1_000_000, format_writers.write_zipped_zarr, {"zarr": format_readers.read_zipped_zarr}, {}),
    "npy-metadata": Format(
        1_000_000,
        format_writers.write_shards_with_metadata,
        {"numpy": format_readers.read_shards_with_metadata},
        NAMED_COLUMN_OPTIONS | {"metadata": "*.parquet"},
        list_array_shards,
    ),
    "polars-query": make_query_format("polars", format_readers.open_polars_query, methodcaller("collect")),
    "duckdb-query": make_query_format("duckdb", format_readers.open_duckdb_query, methodcaller("to_arrow_table")),
    "arrow-dataset": make_query_format("pyarrow", format_readers.open_arrow_dataset, methodcaller("to_table")),
}


def build_label_file(row_count: int, class_count: int) -> Path:
    def write_labels(path: Path) -> None:
        np.save(path, np.random.default_rng(0).integers(class_count, size=row_count, dtype=np.int32))

    return build_once(f"{row_count}-labels-{class_count}.npy", write_labels, INPUT_DIRECTORY)


def build_input(name: str, row_count: int, class_count: int | None = None) -> ConversionInput:
    """Build a file of format `name`. With `class_count`, a label file replaces its label column."""
    options = dict(FORMATS[name].convert_options)
    if class_count is not None or "label_column" not in options:
        options["labels"] = build_label_file(row_count, class_count or CLUSTER_COUNT)
        if "label_column" in options:
            options["drop_columns"] = options.pop("label_column")
    file_format = FORMATS[name]
    file_name = f"{row_count}-{file_format.file_name or name}"
    path = build_once(file_name, lambda path: file_format.write(path, row_count), INPUT_DIRECTORY)
    if "metadata" in options:
        options["metadata"] = path / options["metadata"]
    return ConversionInput(path, options, file_format.open_source)


def convert_file(path: Path, options: dict, open_source: Callable[[Path], object]) -> None:
    lakm_scale.convert(open_source(path), OUTPUT_PATH, progress=False, **options)


def remove_output() -> None:
    remove_path(OUTPUT_PATH)
    os.sync()


def time_format(name: str, repeat_count: int) -> dict[str, float]:
    """Return the median seconds of interleaved runs from the page cache, by peer and for "convert" and "copy"."""
    file_format = FORMATS[name]
    path, options, open_source = build_input(name, file_format.row_count)
    warm_up_input = build_input(name, BLOCK_ROWS)
    remove_output()
    convert_file(*warm_up_input)
    for read_file in file_format.peers.values():
        read_file(warm_up_input.path)
    functions = {
        "convert": partial(convert_file, options=options, open_source=open_source),
        **file_format.peers,
        "copy": partial(copy_and_sync, target=OUTPUT_PATH),
    }
    times = {key: [] for key in functions}
    for _ in range(repeat_count):
        for key, function in functions.items():
            remove_output()
            fill_page_cache(path)
            times[key].append(time_call(function, path).seconds)
    remove_output()
    return {key: median(seconds) for key, seconds in times.items()}


def format_comparison(seconds: float, convert_seconds: float) -> str:
    return f"{seconds:.2f}, {seconds / convert_seconds:.2f}x"


def print_speed_table(names: list[str], repeat_count: int) -> None:
    rows = []
    for name in names:
        file_format = FORMATS[name]
        seconds = measure_in_subprocess(time_format, name, repeat_count).value
        fastest_peer = min(file_format.peers, key=seconds.get)
        byte_count = sum(file.stat().st_size for file in list_files(build_input(name, file_format.row_count).path))
        rows.append(
            [
                name,
                f"{file_format.row_count:,}",
                f"{byte_count / 1e9:.2f}",
                f"{seconds['convert']:.2f}",
                f"{format_comparison(seconds[fastest_peer], seconds['convert'])} ({fastest_peer})",
                format_comparison(seconds["copy"], seconds["convert"]),
                f"{seconds['convert'] / (seconds[fastest_peer] + seconds['copy']):.2f}",
            ]
        )
    print_table(
        ["File", "Rows", "GB", "Convert, s", "Fastest read, s", "Synced copy, s", "Convert / (read + copy)"], rows
    )


def print_memory_table(names: list[str], runs: list[MemoryRun]) -> None:
    rows = []
    for name in names:
        row_count = max(FORMATS[name].row_count // 4 // BLOCK_ROWS, 1) * BLOCK_ROWS
        peaks = []
        for run in runs:
            path, options, open_source = build_input(name, run.row_multiplier * row_count, run.class_count)
            remove_output()
            peaks.append(
                measure_in_subprocess(
                    convert_file, path, options | {"memory_limit": run.memory_limit}, open_source
                ).peak_gb
            )
        remove_output()
        remove_path(path)  # the largest input
        rows.append([name, f"{row_count:,}", *(f"{peak:.2f}" for peak in peaks)])
    print_table(["File", "Rows at 1x", *map(str, runs)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["speed", "memory", "build"])
    parser.add_argument("names", nargs="*", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limited", action="store_true", help="measure memory only under a memory limit")
    arguments = parser.parse_args()
    names = arguments.names or list(FORMATS)
    if arguments.action == "speed":
        print_speed_table(names, arguments.repeats)
    elif arguments.action == "memory":
        print_memory_table(names, [run for run in MEMORY_RUNS if run.memory_limit or not arguments.limited])
    else:
        for name in names:
            build_input(name, FORMATS[name].row_count)
            build_input(name, BLOCK_ROWS)


if __name__ == "__main__":
    main()
