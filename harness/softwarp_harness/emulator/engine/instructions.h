// Helpers for the PTX instructions that need more than one C++ expression. Registers hold raw bits, which `f32` and
// its relatives reinterpret as floats.
#pragma once
#include <fenv.h>

#include "kernel.h"

#define INLINE static inline __attribute__((always_inline))
using u128 = unsigned __int128;
using s128 = __int128;

INLINE float f32(u32 b) { return __builtin_bit_cast(float, b); }
INLINE double f64(u64 b) { return __builtin_bit_cast(double, b); }
INLINE float f16(u16 b) { return __builtin_bit_cast(_Float16, b); }
INLINE float bf16(u16 b) { return f32((u32)b << 16); }
INLINE u32 f32_bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE u64 f64_bits(double x) { return __builtin_bit_cast(u64, x); }
static u16 f16_bits(double x) { return x != x ? 0x7fff : __builtin_bit_cast(u16, (_Float16)x); }
static u16 bf16_bits(double x) {
  if (x != x) return 0x7fff;
  u32 b = f32_bits(x);
  if (f32(b) != x) b = (b - (__builtin_fabs(f32(b)) > __builtin_fabs(x))) | 1;  // round to odd first
  return (b + 0x7fff + (b >> 16 & 1)) >> 16;
}

// An 8-bit float is a bit field of a float16. The exponent bias of e4m3 is lower by 8, and it has no infinity.
INLINE float e5m2(u8 b) { return f16(b << 8); }
INLINE float e4m3(u8 b) { return (b & 0x7f) == 0x7f ? f16(0x7fff) : 256 * f16((b & 0x80) << 8 | (b & 0x7f) << 7); }
INLINE u8 e5m2_bits(double x) { return f16_bits(x) >> 8; }  // these two need a value from `round_to_format`
INLINE u8 e4m3_bits(double x) {
  u16 b = f16_bits(x / 256);
  return (b >> 8 & 0x80) | (b >> 7 & 0x7f);
}

// This is ptxas's expansion of cvt.rna, which turns a NaN whose payload has only low bits into an infinity.
INLINE u32 round_away_to_tf32(float x) { return (f32_bits(x) + 0x1000 * __builtin_isfinite(x)) & ~0x1fff; }

struct FloatFormat {
  int mantissa_bits, min_exponent;
  double max;
};
constexpr FloatFormat F16{10, -14, 65504}, BF16{7, -126, 0x1.fep127}, TF32{10, -126, 0x1.ffcp127};
constexpr FloatFormat E4M3{3, -6, 448}, E5M2{2, -14, 57344};

// Rounds `x` to a value of `format`, in the direction of `round_to_integer`. A long double holds any 64-bit integer.
static double round_to_format(long double x, FloatFormat format, long double (*round_to_integer)(long double),
                              bool saturates) {
  if (x && __builtin_isfinite(x)) {
    int shift = format.mantissa_bits - __builtin_fmax(__builtin_ilogbl(x), format.min_exponent);
    x = __builtin_ldexpl(round_to_integer(__builtin_ldexpl(x, shift)), -shift);
    saturates |= !round_to_integer(__builtin_copysignl(0.75, x));  // rounding towards zero does not overflow
  }
  return __builtin_fabsl(x) > format.max ? __builtin_copysign(saturates ? format.max : __builtin_inf(), x) : x;
}

template <class T>
INLINE T ftz(T x, double min_normal = 0x1p-126) {
  return __builtin_fabs(x) < min_normal ? x * 0 : x;
}
template <class T>
INLINE bool is_normal_or_zero(T x) {
  return __builtin_isnormal(x) || x == 0;
}
template <class T>
INLINE bool is_subnormal(T x) {
  return __builtin_isfinite(x) && !is_normal_or_zero(x);
}
template <class T>
INLINE T sat(T x) {
  return x > 0 ? (x < 1 ? x : 1) : 0;
}
template <class T>
INLINE T relu(T x) {
  return x < 0 ? 0 : x;
}
template <class T>
INLINE T max_number(T a, T b) {
  return a != a ? b : b != b ? a : a == b ? (__builtin_signbit(a) ? b : a) : a > b ? a : b;
}
template <class T>
INLINE T min_number(T a, T b) {
  return -max_number(-a, -b);
}
template <class T>
INLINE T max_nan(T a, T b) {
  return a != a || b != b ? a + b : max_number(a, b);
}
template <class T>
INLINE T min_nan(T a, T b) {
  return a != a || b != b ? a + b : min_number(a, b);
}
template <class T>
INLINE T apply_xorsign(T magnitude, T a, T b) {
  return !__builtin_signbit(a) == !__builtin_signbit(b) ? magnitude : -magnitude;
}
template <class T, class Source>
INLINE T saturate_to_int(Source x, Source lower_bound, Source upper_bound, T max, T nan_result) {
  return x != x ? nan_result : x <= lower_bound ? (T)lower_bound : x >= upper_bound ? max : (T)x;
}
INLINE s32 saturate_to_s32(s64 x) { return x < INT32_MIN ? INT32_MIN : x > INT32_MAX ? INT32_MAX : x; }

// Evaluates `op` under a directed rounding mode.
template <class R, class T, class Op>
static __attribute__((noipa)) R evaluate_rounded(int mode, Op op, T a, T b = 0, T c = 0) {
  volatile T x = a, y = b, z = c;
  fesetround(mode);
  volatile R result = op(x, y, z);
  fesetround(FE_TONEAREST);
  return result;
}

// Approximate instructions get a deterministic error within the bound that the PTX manual states,
// so that tolerances met here are likely to be met on hardware.
INLINE double get_pseudorandom_error(float x) { return (s32)(f32_bits(x) * 2654435761u) * 0x1p-31; }
static float approximate_ex2(float x) {
  return x == __builtin_truncf(x) ? __builtin_exp2f(x) : __builtin_exp2(x) * (1 + get_pseudorandom_error(x) * 0x1p-24);
}
static float approximate_lg2(float x) {
  return __builtin_log2(x) + (x > 0.5f && x < 2 && x != 1 ? get_pseudorandom_error(x) * 0x1p-23 : 0);
}
static float approximate_tanh(float x) {
  return __builtin_fabsf(x) > 9
             ? __builtin_copysignf(1, x)
             : min_nan(max_nan(__builtin_tanh(x) * (1 + get_pseudorandom_error(x) * 0x1p-12), -1.), 1.);
}

static u32 prmt(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    u8 byte = ((u64)b << 32 | a) >> 8 * (selector & 7);
    result |= (u32)(u8)(selector & 8 ? (s8)byte >> 7 : byte) << 8 * i;
  }
  return result;
}
static u32 lop3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}
static u64 bfe(u64 a, u32 position, u32 length, u32 width, bool is_signed) {
  u64 result = 0,
      sign = is_signed && length && a >> (position + length < width ? position + length - 1 : width - 1) & 1;
  for (u32 i = 0; i < width; i++) result |= (i < length && position + i < width ? a >> (position + i) & 1 : sign) << i;
  return result;
}
static u64 bfi(u64 a, u64 b, u32 position, u32 length, u32 width) {
  for (u32 i = 0; i < length && position + i < width; i++)
    b = (b & ~(1ull << (position + i))) | (a >> i & 1) << (position + i);
  return b;
}
static u32 fns(u32 mask, u32 base, s32 offset) {
  if (!offset) return base < 32 && mask >> base & 1 ? base : -1;
  for (s32 step = offset > 0 ? 1 : -1; base < 32; base += step)
    if (mask >> base & 1 && !(offset -= step)) return base;
  return -1;
}
static u64 brev(u64 a, u32 width) {
  u64 result = 0;
  for (u32 i = 0; i < width; i++) result = result << 1 | (a >> i & 1);
  return result;
}

// Owns a function's local arrays until the function returns.
struct LocalFrame {
  u32 address;
  LocalFrame(const u32* boundaries, u32 array_count) : address(ptx_push_local_frame(boundaries, array_count)) {}
  ~LocalFrame() { ptx_pop_local_frame(address); }
  operator u64() const { return address; }
};

static void fill_shadows(u32* shadows, u32 size, u32 shadow) {
  for (u32 byte = 0; byte < size; byte++) shadows[byte] = shadow;
}

// Returns the shadow of a binary operation. A defined absorbing operand, such as 0 for `and`, makes the result defined.
INLINE u32 combine_absorbing(u32 left_shadow, bool is_left_absorbing, u32 right_shadow, bool is_right_absorbing) {
  bool is_absorbed = (!left_shadow & is_left_absorbing) | (!right_shadow & is_right_absorbing);
  return (left_shadow | right_shadow) * !is_absorbed;
}

enum ShuffleMode { SHFL_up, SHFL_down, SHFL_bfly, SHFL_idx };
static u32 shfl(ShuffleMode mode, u32 value, u32 operand, u32 clamp, u32 mask, bool& in_range) {
  s32 lane = ptx_thread->laneid;
  s32 segment = clamp >> 8 & 31;
  s32 first = lane & segment;
  s32 limit = first | (clamp & 31 & ~segment);
  operand &= 31;
  s32 source = mode == SHFL_up     ? lane - operand
               : mode == SHFL_down ? lane + operand
               : mode == SHFL_bfly ? lane ^ operand
                                   : first | (operand & ~segment);
  in_range = mode == SHFL_up ? source >= limit : source <= limit;
  return ptx_run_collective(SHUFFLE, mask, value, in_range ? source : lane);
}
