"""Folders that transformers and vLLM read. See docs/serving.md."""

from distfp8.persistence.serving.formats import FORMATS
from distfp8.persistence.serving.report import ExportReport
from distfp8.persistence.serving.writer import write_folder
