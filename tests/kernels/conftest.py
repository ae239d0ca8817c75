import pytest


@pytest.fixture(scope="module", params=["twin", "triton"])
def backend(request):
    """The operations under test, and the device that their tensors belong on."""
    import torch

    import stepcheck_kernels

    if request.param == "twin":
        yield stepcheck_kernels, "cpu"
    elif torch.cuda.is_available():
        yield stepcheck_kernels, "cuda"
    else:
        pytest.importorskip("triton")
        from stepcheck_kernels import dispatch, gpu
        from tests.kernels.interpreter import interpret

        with pytest.MonkeyPatch.context() as patch:
            interpret(patch)
            patch.setattr(dispatch, "_backend", lambda tensor: gpu)
            yield stepcheck_kernels, "cpu"
