"""These tests run on CUDA where there is one. They need torch, transformers, attrs and pytest."""

import pytest

pytest.importorskip("torch")
