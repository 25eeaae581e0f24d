-- A sliding window for each key, as a sorted set with one entry for each request that passed.
-- ARGV: a name for this request, the time in microseconds ('' for Redis's own), an app's size for entries,
-- then each window's limit, its seconds, and the place in KEYS of its log or 0.
-- Returns the deciding key's place, whether it allows, what remains, the wait, and the entries evicted.
local call = redis.call
local clock = call('TIME')
local request, now, max_size = ARGV[1], tonumber(ARGV[2]) or clock[1] * 1000000 + clock[2], tonumber(ARGV[3])
local ENTRY_OVERHEAD, MOST_REMOVED = 240, 100
local windows = #ARGV / 3 - 1

local function score(time)
  return string.format('%.0f', time)
end

-- An app can have any number of users and addresses, so their entries are listed in a log, oldest first.
local function log_entry(log, key, span)
  local length, evicted = call('RPUSH', log, request .. ' ' .. key), 0
  for _ = 1, math.min(3, length - 1) do
    local oldest, window = string.match(call('LINDEX', log, 0), '^(%S*) (.*)$')
    local at = call('ZSCORE', window, oldest)
    if at and math.abs(now - at) < span then
      if length * (ENTRY_OVERHEAD + 2 * math.max(#key, #window)) <= max_size then break end
      evicted = evicted + 1
    end
    call('ZREM', window, oldest)
    call('LPOP', log)
    length = length - 1
  end
  return evicted
end

local verdict
for place = 1, windows do
  local key, limit, span = KEYS[place], tonumber(ARGV[3 * place + 1]), ARGV[3 * place + 2] * 1000000
  local expired = call('ZCOUNT', key, '-inf', score(now - span))
  local ahead = call('ZCOUNT', key, score(now + span), '+inf') -- From a clock that was wrong.
  local used = call('ZCARD', key) - expired - ahead
  if used >= limit then
    local rank = expired + used - limit
    local wait = call('ZRANGE', key, rank, rank, 'WITHSCORES')[2] + span - now
    if not verdict or verdict[2] == 1 or wait > verdict[4] then verdict = {place, 0, 0, wait, 0} end
  elseif not verdict or (verdict[2] == 1 and limit - used - 1 < verdict[3]) then
    verdict = {place, 1, limit - used - 1, 0, 0}
  end
  if expired > 0 then call('ZREMRANGEBYRANK', key, 0, math.min(expired, MOST_REMOVED) - 1) end
  if ahead > 0 then call('ZREMRANGEBYRANK', key, -math.min(ahead, MOST_REMOVED), -1) end
end
for place = 1, verdict[2] == 1 and windows or 0 do
  local key, seconds, log = KEYS[place], ARGV[3 * place + 2], KEYS[tonumber(ARGV[3 * place + 3])]
  call('ZADD', key, score(now), request)
  call('EXPIRE', key, seconds + 1)
  if log then
    verdict[5] = verdict[5] + log_entry(log, key, seconds * 1000000)
    call('EXPIRE', log, seconds + 1)
  end
end
return verdict
