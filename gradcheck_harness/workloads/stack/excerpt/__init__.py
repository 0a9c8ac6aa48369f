"""Cutting a short script out of the harness's own source, for one case.

The script holds an entry function's body and the functions and classes of ours that it reaches.

- A *static* name, such as `case`, has a known value. Conditions on it are decided, and its values
  become literals or named constants. So do a module's upper-case constants.
- An *omitted* name takes with it each statement and `with` item that mentions it. So does a
  function that is left with nothing to do.
- Parameters and arguments of either kind go, as do annotations. Very short functions are inlined.

So the quoted code gives a parameter one meaning under one name, and passes it by position.
"""
