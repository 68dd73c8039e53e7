import argparse
import subprocess
import sys

from omegabuffer.cli.options import add_settings, parse_settings
from omegabuffer.supervised.benchmark.settings import StreamSettings


def test_module_help_does_not_import_numpy_torch_or_polars():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "omegabuffer", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "weigh" in process.stdout
    assert not {"numpy", "torch", "polars"} & set(process.stderr.split())


def test_parse_settings_maps_options_to_fields():
    parser = argparse.ArgumentParser()
    add_settings(parser, StreamSettings, positional=["scenario"], epochs=3)
    arguments = parser.parse_args(["gaussians", "--seeds", "1", "2", "--steps", "9"])
    assert parse_settings(arguments, StreamSettings) == StreamSettings(
        "gaussians", seeds=(1, 2), steps=9, epochs=3
    )
