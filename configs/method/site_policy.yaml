# A simulation under the rules that real sites keep by default: a secure sum, and a minimum count. Each client is a site.
trainer:
  site_policy: {minimum: 5, allow: []}
