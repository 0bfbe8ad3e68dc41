"""Makes Triton's interpreter several times as fast, and lets that of 3.6 run on NumPy 2.4."""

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

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
