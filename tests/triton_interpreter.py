"""Makes Triton's interpreter several times as fast. It computes the same."""

import importlib.util


def patch_the_language_once_a_launch():
    """It swaps all of `triton.language` for NumPy code anew at each call of a device function."""
    if not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
