"""Names for the ASCII codes that kernels compare bytes with.

Import them by name: the cache of compiled kernels follows a module's own constants, and not another's attributes.
"""

NEWLINE = ord("\n")
RETURN = ord("\r")
SPACE = ord(" ")  # The codes below it are control characters.
DELETE = 0x7F

QUOTE = ord('"')
APOSTROPHE = ord("'")
BACKSLASH = ord("\\")
COLON = ord(":")
COMMA = ord(",")
DOT = ord(".")
HASH = ord("#")
LESS_THAN = ord("<")
MINUS = ord("-")
PLUS = ord("+")
QUESTION_MARK = ord("?")
OPEN_BRACKET = ord("[")
CLOSE_BRACKET = ord("]")
OPEN_BRACE = ord("{")
CLOSE_BRACE = ord("}")

ZERO = ord("0")
ONE = ord("1")
NINE = ord("9")

CASE_BIT = 0x20  # With this bit set, a letter is in lower case.
LOWER_A = ord("a")
LOWER_E = ord("e")
LOWER_F = ord("f")
LOWER_N = ord("n")
LOWER_Q = ord("q")
LOWER_U = ord("u")
LOWER_X = ord("x")
LOWER_Z = ord("z")
UPPER_I = ord("I")
