# Checks of the machine code that the real compilers make of the templates.
