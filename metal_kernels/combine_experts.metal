// The weighted sum of a token's experts, with the residual if ADDS_RESIDUAL. A thread serves one element.
//
//   products  T     [pairs, 1, hidden]
//   weights   T     [tokens, top_k]
//   places    uint  [tokens, top_k]: each pair's row of products
//   residual  T     [tokens, hidden]
//   combined  T     [tokens, hidden]

// ---- kernel body ----

const ulong element = ulong(thread_position_in_grid.x);
const int token = int(thread_position_in_grid.y);
const ulong hidden = ulong(products_shape[2]);
const int top_k = weights_shape[1];
const ulong target = ulong(token) * hidden + element;

float sum = 0.0f;
for (int pair = token * top_k; pair < (token + 1) * top_k; pair++) {
  const float product = static_cast<float>(products[ulong(places[pair]) * hidden + element]);
  sum += static_cast<float>(weights[pair]) * product;
}
if (ADDS_RESIDUAL) {
  sum += static_cast<float>(residual[target]);
}
combined[target] = static_cast<T>(sum);
