"""Cutting a short script for one case out of the harness's own source.

The script holds the body of an entry function, and each function and class of the harness that the
body reaches. These rules shorten it:

- A *static* name, such as `case`, has a known value. Conditions on it are evaluated, and its values
  become literals or named constants. The same goes for a module's upper-case constants.
- An *omitted* name, such as `observer`, is removed with each statement and `with` item that
  mentions it. So is a function whose body has become empty.
- Static and omitted parameters are removed with their arguments, and so are all annotations.
- Very short functions are inlined.
- A dataclass becomes one function. `Run(a, b).train()` becomes `train(a, b)`, where `train` must be
  the first method. `self.x` becomes `x`, the other public methods become nested functions, and a
  call of a private method is replaced by that method's body.
- The first line of a function's docstring becomes a comment on its `def` line.

Code that scripts are cut from must therefore follow these rules:

- A parameter has the same name in every function that takes it, and is passed by position.
- A dataclass calls a private method as `self._m(x)` or `y = self._m(x)`, with arguments that are
  named like the parameters. A private method may return only as its last action, and its local
  variables must not overwrite any that its caller still needs.
- The first line of a docstring is a whole sentence, which makes sense in the script too.
"""
