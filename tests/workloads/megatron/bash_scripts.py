"""Writes random bash scripts, within the subset that the reader evaluates or beyond it."""

import random
import re

HELPERS = {
    "part.sh": 'Z="${1:-none}-$#"; [ "$1" = a ] && return 1; X+=p\n',
    "child.sh": 'python show.py --child "$X" "${Y-unset}" "$@"; X=lost\n',
}
START = """X=ab.c; Y="a  b"; E=; N=3; M=-2; A=(a "b c" ""); declare -A T=([a]=1 [b]="x y")
O="--seed 1"; set -- p "q r"
f() { local X=$1; Z="$X:$#"; [ -n "$2" ]; }
g() { echo "g$1" $Y; return 3; }
"""
END = """
python show.py --x "$X"
python show.py --y $Y
python show.py --z "${Z-unset}" "${E-unset}"
python show.py --n "$N" "$M"
python show.py --a "${A[@]}"
python show.py --t "${T[a]}" "${#T[@]}"
python show.py --arguments "$@"
python show.py --options $O
"""

# A grammar: each «name» is replaced by one of the lines under that name.
SUBSET = r"""
name: X ¦ Y ¦ Z ¦ E
read: X ¦ Y ¦ Z ¦ E ¦ U ¦ N ¦ 1 ¦ 2 ¦ 3 ¦ A ¦ A[1] ¦ A[N-3] ¦ T[a] ¦ T[c]
plain: a ¦ b ¦ ab ¦ a.b ¦ 1 ¦ x=y ¦ a/b ¦ c
pattern: a ¦ a* ¦ *b ¦ ? ¦ *.* ¦ [ab] ¦ [!a]* ¦ "a*" ¦ \? ¦ b?* ¦ ' ' ¦ "$X"
number: 0 ¦ 1 ¦ 2 ¦ 7 ¦ 010 ¦ 0x1f ¦ N ¦ M ¦ $N ¦ ${M} ¦ U ¦ ${#A[@]} ¦ $#
sum: «number» ¦ «number» ¦ «sum» «sign» «sum» ¦ («sum») ¦ - «number» ¦ !«number» ¦ «sum» / 2
sum: («sum») % 3 ¦ («sum» ? «sum» : «sum») ¦ N++ ¦ --M ¦ (N += «number») ¦ «number» ** 2 ¦ 1--2
sign: + ¦ - ¦ * ¦ < ¦ >= ¦ == ¦ != ¦ && ¦ || ¦ & ¦ ^ ¦ | ¦ << 1 +
default: - ¦ :- ¦ + ¦ :+
expansion: $«name» ¦ ${«read»} ¦ ${«read»«default»«operand»} ¦ ${«name»:=«plain»} ¦ ${#X} ¦ $# ¦ $*
expansion: ${«read»#«pattern»} ¦ ${«read»##«pattern»} ¦ ${«read»%«pattern»} ¦ ${«read»%%«pattern»}
expansion: ${«read»/b/«plain»} ¦ ${«read»//a} ¦ ${N//[0-9]/n} ¦ ${«read»/#a/z} ¦ ${«read»/%?/z}
expansion: ${«read»^^} ¦ ${«read»^} ¦ ${«read»,,} ¦ ${«name»:1} ¦ ${«name»:1:2} ¦ ${«name»: -2}
expansion: $@ ¦ ${A[@]} ¦ ${A[*]} ¦ ${@:2} ¦ ${@:1:1} ¦ ${A[@]:1:2} ¦ ${A[@]: -1} ¦ ${#A[@]}
expansion: ${!A[@]} ¦ ${A[@]/a/z} ¦ ${A[@]#a} ¦ $((«sum»)) ¦ $[«number»+1] ¦ $(«printer») ¦ `g 1`
operand: «plain» ¦ ¦ a b ¦ "a b" ¦ $«name» ¦ "$«name»" ¦ ${«read»:-«plain»}
piece: «plain» ¦ «expansion» ¦ "«expansion»" ¦ "«plain» «expansion»«expansion»" ¦ 'a $X' ¦ "" ¦ \ a
piece: $'a\tb'
piece: "a\"\$\b" ¦ «expansion»
word: «piece» ¦ «piece» ¦ «piece»«piece»
words: «word» ¦ «word» «word» ¦ «word» «word» «word» ¦ {1..3} ¦ a{b,c}«piece»
printer: echo a «words» ¦ echo -n a «word»; echo b ¦ printf '%s,' «words» ¦ g «word» ¦ seq 2 4
printer: expr 7 \* 2
printer: dirname a/"$X" ¦ basename a/b.sh .sh ¦ echo a"$X" | tr a-z A-Z ¦ X=in; echo $X ¦ echo a >&2
printer: cat <<<«word» ¦ if «test»; then echo a; fi ¦ case a in a) echo b;; esac
test: [ "«expansion»" = «plain» ] ¦ [ -n $«name» ] ¦ [ -z "$«name»" ] ¦ [ $«name» = a ]
test: [ $«name» ]
test: [ $N -gt 2 -a -n "$E" ] ¦ test $M -le $E ¦ [ ! "$X" != a -o "$Y" ] ¦ [[ «word» == «pattern» ]]
test: [[ -z $«name» || ( $N -lt 3 && ! $X ) ]] ¦ [[ $X =~ ^(a|b)b+ ]] ¦ [[ $X =~ ^[a-c]+\.c$ ]]
test: [[ -v «name» ]]
test: (( «sum» )) ¦ true ¦ false ¦ ! «test» ¦ f «words» ¦ «test» && «test» ¦ «test» || «test»
test: let "N = «number»"
flags: --swiglu ¦ --seed 2 ¦ --lr 1 ¦ --recompute-modules a b ¦ --save x --bf16
simple: «name»=«word» ¦ «name»=«word» ¦ «name»+=«word» ¦ N=$((«sum»)) ¦ A=(«words») ¦ A+=(«words»)
simple: A[0]=«word» ¦ T[«plain»]=«word» ¦ export «name» ¦ export «name»=«word»
simple: declare «name»=«word»
simple: unset «name» ¦ set -- «words» ¦ shift ¦ shift 2 ¦ X=«word» f «words» ¦ O="$O «flags»"
simple: O="«flags»"
simple: eval '«name»=$Y' ¦ eval "Z=\$$(echo X)" ¦ . ./part.sh «words»
simple: Y=«plain» bash child.sh «words»
simple: bash -c 'python show.py --inner "$X" "$1"' name «word» ¦ printf -v Z '%d-%s' 4 "$Y" ¦ «test»
simple: read -r X Z <<<"$Y c d" ¦ IFS=. read -ra A <<<"$X" ¦ { V=«name»; Z=${!V}; }
simple: python show.py --now «words» [0]*2+[1]
leave: break ¦ continue
block: «statement» ¦ «statement»; «statement» ¦ «statement» # a comment⏎«statement»
statement: «simple» ¦ «simple» ¦ «simple» ¦ «simple» ¦ «test» && «simple» ¦ «test» || { «block»; }
statement: if «test»; then «block»; fi
statement: if «test»⏎then «block»; elif «test»; then «block»; else «block»; fi
statement: case "«expansion»" in «pattern») «block»;; (a|«pattern») «block»;;⏎*) «block»⏎esac
statement: for Z in «words»; do «simple»; «test» && «leave»; «simple»; done ¦ ( «block» )
statement: «simple» | true
statement: for ((i = 0; i < 2; i++)); do «simple»; if «test»; then «leave»; fi; «simple»; done
statement: k=; until [ "$k" = xx ]; do k+=x; «simple»; «test» && «leave»; «simple»; done
statement: h() { local Y N=5; «simple»; «test» && return; «simple»; }; h «words»
statement: Z=$(cat <<END⏎a "$X" \$ «expansion»⏎END⏎) ¦ for Z; do X+=$Z; done
statement: { «block»; } >/dev/null
"""
# To the reader, `yes_` and `no_` are programs, whose success and output it cannot know.
BEYOND = r"""
test: yes_ ¦ no_ ¦ yes_ ¦ no_ ¦ yes_ ¦ no_ ¦ [ -f nothing ] ¦ [[ $X == @(a|ab.c) ]] ¦ [[ $X < b ]]
test: [[ $X == [[:alpha:]]* ]]
expansion: $(yes_) ¦ $(no_) ¦ ${X@Q} ¦ ${!X*} ¦ ${X^^a} ¦ $((A[0] = 2#11)) ¦ ${X/a/&&} ¦ ${T[@]}
expansion: $? ¦ ${X~~}
piece: $'\x41' ¦ *.sh ¦ {a..c} ¦ {01..2} ¦ ~+ ¦ {a,{b,c}}
simple: unset "A[1]" ¦ A[5]=x ¦ A=([2]=x y) ¦ IFS=. ¦ IFS= ¦ declare -i N ¦ declare -u X
simple: mapfile -t A <<<"$Y"
simple: read X < <(echo a) ¦ eval "$(yes_ X=1)" ¦ export $(yes_ Z=1) ¦ getopts a: Z -a1 ¦ set -f
simple: set -a
simple: shopt -s nullglob ¦ { echo X=w >made.sh; . ./made.sh; } ¦ unset $(yes_ X)
simple: { [[ $X =~ (.) ]]; Z=$BASH_REMATCH; }
statement: while read -r Z; do X+=$Z; O+=" --bf16"; done <<<"$Y"
statement: for Z in $(yes_ a b c); do «simple»; done
statement: case a in a) X=1;& b) Y=2;; esac ¦ r() { local -n R=X; R=ref; }; r ¦ «simple» & wait
"""


def _rules(*grammars):
    rules = {}
    for line in filter(None, "\n".join(grammars).splitlines()):
        name, choices = line.split(":", 1)
        rules.setdefault(name, []).extend(re.split(r" ¦(?= )", choices))
    return {name: [choice[1:] for choice in choices] for name, choices in rules.items()}


_RULES = {False: _rules(SUBSET), True: _rules(SUBSET, BEYOND)}


def script(seed, goes_beyond):
    """Return a script that ends by passing each of its variables to a program."""
    chance, rules = random.Random(seed), _RULES[goes_beyond]

    def write(name, depth):
        choices = rules[name][:2] if depth > 5 else rules[name]
        return re.sub(r"«(\w+)»", lambda found: write(found[1], depth + 1), chance.choice(choices))

    body = "\n".join(write("statement", 0) for _ in range(3))
    return START + body.replace("⏎", "\n") + END
