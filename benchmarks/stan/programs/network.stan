data {
  int points, inputs, width;
  matrix[points, inputs] x;
  vector[points] y;
}
parameters {
  matrix[inputs, width] hidden_weight;
  row_vector[width] hidden_bias;
  vector[width] output_weight;
  real output_bias;
  real<lower=0> sigma;
}
model {
  to_vector(hidden_weight) ~ std_normal();
  hidden_bias ~ std_normal();
  output_weight ~ normal(0, inv_sqrt(width));
  output_bias ~ std_normal();
  sigma ~ std_normal();
  y ~ normal(tanh(x * hidden_weight + rep_matrix(hidden_bias, points)) * output_weight + output_bias, sigma);
}
