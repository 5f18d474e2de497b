"""C macros and functions that generated code calls. A file gets only those that it uses."""

import re

from mnistlm.spec.values import LEAKY_RELU_SLOPE, TANH_GAIN, TANH_SLOPE

COMPILER_MACROS = """\
#ifdef __GNUC__
#define INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#else
#define INLINE inline
#define NO_INLINE
#endif"""

# By element type: the C type of a loaded value, and AVR's function that loads it.
FLASH_READERS = {
    "uint8": ("int32_t", "pgm_read_byte"),
    "int8": ("int32_t", "(int8_t)pgm_read_byte"),
    "uint16": ("int32_t", "pgm_read_word"),
    "int16": ("int32_t", "(int16_t)pgm_read_word"),
    "int32": ("int32_t", "pgm_read_dword"),
    "uint32": ("uint32_t", "pgm_read_dword"),
    "float32": ("float", "pgm_read_float"),
}

# Each definition comes after those that it uses.
DEFINITIONS = {
    "USE_ARM_DSP": r"""/*
 * Cortex-M4, M7 and M33 multiply and accumulate two pairs of int16 in one instruction. The two
 * loads are assembly because compilers do not select UXTB16 with a rotation, or LDRD, from C.
 */
#if defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_SIMD32) && defined(__thumb2__) && \
    defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_BIG_ENDIAN) && \
    (defined(__clang__) || __GNUC__ >= 10)
#define USE_ARM_DSP 1
#include <arm_acle.h>
typedef int32_t __attribute__((may_alias)) aliased_word;
/* Loads bytes 0 and 2 as `even`, and bytes 1 and 3 as `odd`, and advances the pointer. */
#define LOAD_INPUT_PAIRS(even, odd, pointer) \
    __asm__ volatile("ldr %1, [%2], #4\n\tuxtb16 %0, %1\n\tuxtb16 %1, %1, ror #8" \
                     : "=&r"(even), "=&r"(odd), "+r"(pointer) : : "memory")
/* Loads four int16 as two pairs, and advances the pointer. */
#define LOAD_WEIGHT_PAIRS(low, high, pointer) \
    __asm__ volatile("ldrd %0, %1, [%2], #8" \
                     : "=&r"(low), "=&r"(high), "+r"(pointer) : : "memory")
#else
#define USE_ARM_DSP 0
#endif""",
    "read_2_bits": """\
/* Returns element i of an array that holds four in a byte, from the low bits up. */
static INLINE int32_t read_2_bits(const uint8_t *packed, int32_t i)
{
    return (READ_UINT8(&packed[i >> 2]) >> (i & 3) * 2) & 3;
}""",
    "read_4_bits": """\
/* Returns element i of an array that holds two in a byte, the low bits first. */
static INLINE int32_t read_4_bits(const uint8_t *packed, int32_t i)
{
    return (READ_UINT8(&packed[i >> 1]) >> (i & 1) * 4) & 15;
}""",
    "clip": """\
static INLINE int32_t clip(int32_t x, int32_t low, int32_t high)
{
    x = x < low ? low : x;
    return x > high ? high : x;
}""",
    "clip64": """\
static INLINE int32_t clip64(int64_t x, int32_t low, int32_t high)
{
    return x < low ? low : x > high ? high : (int32_t)x;
}""",
    "exp_negative_abs": """\
/* Returns exp(-|x|), as a power of two times a Taylor series of the remainder. */
static float exp_negative_abs(float x)
{
    union { uint32_t bits; float value; } power;
    float series = 1.0f;
    x = x < 0 ? -x : x;
    if (!(x < 87.0f)) return 0.0f;
    int32_t exponent = (int32_t)(x * 1.442695f + 0.5f);
    x = (x - (float)exponent * 0.693359375f) + (float)exponent * 2.1219444e-4f;
    for (int32_t n = 7; n > 0; n--) series = 1.0f - series * x / (float)n;
    power.bits = (uint32_t)(127 - exponent) << 23;
    return power.value * series;
}""",
    "apply_relu": """\
static INLINE float apply_relu(float x)
{
    return x > 0 ? x : 0.0f;
}""",
    "apply_leaky_relu": f"""\
static INLINE float apply_leaky_relu(float x)
{{
    return x > 0 ? x : {LEAKY_RELU_SLOPE}f * x;
}}""",
    "apply_logistic": """\
static float apply_logistic(float x)
{
    float e = exp_negative_abs(x);
    return (x < 0 ? e : 1.0f) / (1.0f + e);
}""",
    "apply_tanh": """\
static float apply_tanh(float x)
{
    float e = exp_negative_abs(2.0f * x);
    return (x < 0 ? e - 1.0f : 1.0f - e) / (1.0f + e);
}""",
    "apply_scaled_tanh": f"""\
static float apply_scaled_tanh(float x)
{{
    return {TANH_GAIN}f * apply_tanh({TANH_SLOPE:.8f}f * x);
}}""",
    "apply_gelu": """\
/* The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26. */
static float apply_gelu(float x)
{
    float t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * (x < 0 ? -x : x));
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    series = t * (0.254829592f + t * (-0.284496736f + t * series));
    float tail = 0.5f * exp_negative_abs(0.5f * x * x) * series;
    return x * (x < 0 ? tail : 1.0f - tail);
}""",
    "apply_softmax": """\
static void apply_softmax(float *z, int32_t count)
{
    float maximum = z[0], sum = 0.0f;
    for (int32_t i = 1; i < count; i++) maximum = z[i] > maximum ? z[i] : maximum;
    for (int32_t i = 0; i < count; i++) sum += z[i] = exp_negative_abs(z[i] - maximum);
    for (int32_t i = 0; i < count; i++) z[i] /= sum;
}""",
}


def select_definitions(code: str) -> list[str]:
    """Return the macros and functions that `code` uses, directly or not, in order of definition.

    `code` must not contain users' text, in which a name could appear by chance.
    """
    selected: list[str] = []
    for name, definition in reversed(DEFINITIONS.items()):
        if any(re.search(rf"\b{name}\b", caller) for caller in (code, *selected)):
            selected.insert(0, definition)
    return [COMPILER_MACROS, _generate_flash_macros("\n".join([code, *selected])), *selected]


def _generate_flash_macros(code: str) -> str:
    """Return IN_FLASH, and the READ_ macros that `code` uses."""
    avr_lines = ["#include <avr/pgmspace.h>", "#define IN_FLASH PROGMEM"]
    other_lines = ["#define IN_FLASH"]
    for element_type, (value_type, avr_function) in FLASH_READERS.items():
        macro = f"READ_{element_type.upper()}"
        if f"{macro}(" in code:
            avr_lines.append(f"#define {macro}(pointer) (({value_type}){avr_function}(pointer))")
            other_lines.append(f"#define {macro}(pointer) (({value_type})*(pointer))")
    comment = "/* On AVR, constants stay in flash only if they are read by special instructions. */"
    return "\n".join([comment, "#ifdef __AVR__", *avr_lines, "#else", *other_lines, "#endif"])
