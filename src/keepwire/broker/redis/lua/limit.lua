-- A sliding window for each key, as a sorted set with one entry for each request that passed.
-- ARGV: a name for this request, the time in microseconds ('' for Redis's own), then each key's limit
-- and seconds. Returns the deciding key's place, whether it allows, what remains, and the wait.
local clock = redis.call('TIME')
local now = tonumber(ARGV[2]) or clock[1] * 1000000 + clock[2]
local verdict
for place, key in ipairs(KEYS) do
  local limit, span = tonumber(ARGV[2 * place + 1]), ARGV[2 * place + 2] * 1000000
  redis.call('ZREMRANGEBYSCORE', key, '-inf', string.format('%.0f', now - span))
  local used = redis.call('ZCARD', key)
  if used >= limit then
    local wait = redis.call('ZRANGE', key, used - limit, used - limit, 'WITHSCORES')[2] + span - now
    if not verdict or verdict[2] == 1 or wait > verdict[4] then verdict = {place, 0, 0, wait} end
  elseif not verdict or (verdict[2] == 1 and limit - used - 1 < verdict[3]) then
    verdict = {place, 1, limit - used - 1, 0}
  end
end
if verdict[2] == 1 then
  for place, key in ipairs(KEYS) do
    redis.call('ZADD', key, string.format('%.0f', now), ARGV[1])
    redis.call('EXPIRE', key, ARGV[2 * place + 2] + 1)
  end
end
return verdict
