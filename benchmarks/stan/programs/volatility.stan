data {
  int days;
  vector[days] squared_returns;
}
parameters {
  real mu;
  real<lower=0, upper=1> phi;
  real<lower=0> sigma;
  vector[days] h;
}
model {
  mu ~ normal(0, 5);
  phi ~ beta(10, 1.5);
  sigma ~ normal(0, 1);
  h[1] ~ normal(mu, sigma / sqrt(1 - phi^2));
  h[2:] ~ normal(mu + phi * (h[:days - 1] - mu), sigma);
  target += -0.5 * (sum(h) + dot_product(squared_returns, exp(-h)));
}
