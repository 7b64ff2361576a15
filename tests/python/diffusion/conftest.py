import pytest

pytest.importorskip("diffusers", reason="needs the diffusion extra")
