-- A channel's events are a stream whose ids are their numbers. `head:` has its epoch and last number.
-- `history` has each stream's size, and their sum under ''. `history:expiry` orders the streams by
-- when their oldest event expires.
local ROW_OVERHEAD = 64

-- Never shortens a key's life, since channels of different ages share some.
local function keep_for(key, time)
  if call('PTTL', key) < time then call('PEXPIRE', key, time + 3600000) end
end

-- An era is one Redis server's time as the master. The next may have started from an older copy, which
-- would give out numbers again, so it gets another epoch.
local function position(channel, keep)
  local key = app .. 'head:' .. channel
  local head = call('HMGET', key, 'epoch', 'seq', 'era')
  if head[3] ~= era then
    if not head[2] then
      -- Its events have outlived their numbering.
      local size = call('HGET', app .. 'history', channel)
      if size then add(app .. 'history', '', -size) end
      call('HDEL', app .. 'history', channel)
      call('ZREM', app .. 'history:expiry', channel)
      call('DEL', app .. 'events:' .. channel)
    end
    head = {string.sub(redis.sha1hex(era .. clock[1] .. clock[2]), 1, 10), head[2] or 0}
    call('HSET', key, 'epoch', head[1], 'seq', head[2], 'era', era)
  end
  keep_for(key, keep)
  return head[1], tonumber(head[2])
end

-- Fields: at, expires, sender, payload.
local function drop_oldest(channel)
  local key = app .. 'events:' .. channel
  local oldest = call('XRANGE', key, '-', '+', 'COUNT', 2)
  local size
  if oldest[2] then
    size = #oldest[1][2][8] + ROW_OVERHEAD
    call('XTRIM', key, 'MINID', oldest[2][1])
    call('ZADD', app .. 'history:expiry', oldest[2][2][4], channel)
  else
    size = call('HGET', app .. 'history', channel) or 0
    call('DEL', key)
    call('ZREM', app .. 'history:expiry', channel)
  end
  add(app .. 'history', channel, 0 - size)
  return add(app .. 'history', '', 0 - size)
end

-- Drops what has expired, and then what expires soonest while the app is over its size.
local function trim_history(max_size, size, at_most)
  for _ = 1, at_most do
    local first = call('ZRANGE', app .. 'history:expiry', 0, 0, 'WITHSCORES')
    if not first[1] or (size <= max_size and tonumber(first[2]) > now) then return end
    size = drop_oldest(first[1])
  end
end

local function append(channel, sender, payload, count, age, max_size)
  local key = app .. 'events:' .. channel
  local epoch = position(channel, WEEK + age)
  local seq = call('HINCRBY', app .. 'head:' .. channel, 'seq', 1)
  call('XADD', key, seq, 'at', now, 'expires', now + age, 'sender', sender, 'payload', payload)
  call('ZADD', app .. 'history:expiry', 'NX', now + age, channel)
  add(app .. 'history', channel, #payload + ROW_OVERHEAD)
  local size = add(app .. 'history', '', #payload + ROW_OVERHEAD)
  -- Twice the count is held, which gives a replay time to read what it was promised.
  for _ = 1, math.min(call('XLEN', key) - 2 * count - 16, 16) do size = drop_oldest(channel) end
  trim_history(max_size, size, 2000)
  for _, each in ipairs({key, app .. 'history', app .. 'history:expiry'}) do keep_for(each, WEEK + age) end
  tell(channel, {'numbered/1', epoch, seq, sender, payload})
end

-- The epoch, the first number that can be recovered, and the last number.
local function window(channel, count, age)
  local epoch, head = position(channel, age)
  local key = app .. 'events:' .. channel
  local first, last = head + 1 - math.min(count, call('XLEN', key)), head + 1
  while first < last do
    local middle = math.floor((first + last) / 2)
    local at = call('XRANGE', key, middle, middle)[1][2][2]
    if at + age > now then last = middle else first = middle + 1 end
  end
  return {epoch, first, head}
end
