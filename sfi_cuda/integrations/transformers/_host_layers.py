"""Class paths in the pickled caches of release 0.2."""

from transformers import cache_utils

PlainLayer = cache_utils.DynamicLayer
WindowLayer = cache_utils.DynamicSlidingWindowLayer
StaticWindowLayer = cache_utils.StaticSlidingWindowLayer
LinearLayer = cache_utils.LinearAttentionLayer
LinearWindowLayer = cache_utils.LinearAttentionAndSlidingWindowAttentionLayer
StaticLinearWindowLayer = cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer
