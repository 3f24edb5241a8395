#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "huggingface_hub>=1.0", "packaging>=23", "paramiko>=3.4", "python_dotenv>=1", "PyYAML>=6", "requests>=2.31",
#   "rich>=13", "shfmt_py>=4",
# ]
# ///
"""List the Instinct GPUs of this machine or of --host."""

from instinct_serve.entry import run

if __name__ == "__main__":
    run("detect")
